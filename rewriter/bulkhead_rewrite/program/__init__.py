"""One view of an image or an object: addresses, symbols and relocated fields."""
