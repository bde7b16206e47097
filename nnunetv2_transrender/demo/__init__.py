"""`transrender demo` and `transrender starter`: the whole workflow on simulated scans."""
