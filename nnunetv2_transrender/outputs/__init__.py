"""The output directories that the package manages: masks, reports and BIDS derivatives."""
