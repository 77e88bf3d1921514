from mldpfs.cli import main

main(prog_name="mldpfs")
