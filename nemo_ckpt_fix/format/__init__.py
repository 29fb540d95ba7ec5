"""Records, index and marker: building, parsing and checking. Imports no torch."""
