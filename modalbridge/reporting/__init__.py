"""Reports of runs and studies: an HTML page, and tables of scores aggregated across seeds."""
