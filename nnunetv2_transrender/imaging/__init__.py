"""Image I/O, registration and overlay rendering. Imports no torch; import the submodules directly."""
