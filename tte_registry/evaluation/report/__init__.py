"""From a folder of results to tables and a page of plots."""
