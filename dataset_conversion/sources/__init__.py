"""One module per source. Its `find_cases(files)` returns a `Collection`, or None if no file matches its layout."""
