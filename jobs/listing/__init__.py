"""Job lists: filters, pages, counts and array summaries."""
