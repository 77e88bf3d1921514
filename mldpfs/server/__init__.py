"""`mldpfs serve`: a shared cache, a REST API and a catalogue page for one store. No other package depends on it."""
