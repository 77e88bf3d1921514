"""One module for each system. Every side shuffles, and yields tokens with their positions in the document."""
