"""Splitting a list into pages."""


def count_pages(item_count, page_size):
    """Return the number of pages that `item_count` items need."""
    return item_count // page_size
