"""What `import mldpfs` offers."""
