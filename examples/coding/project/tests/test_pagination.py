import unittest

from pagination import count_pages


class CountPagesTest(unittest.TestCase):
    def test_full_pages(self):
        self.assertEqual(count_pages(20, 10), 2)

    def test_partial_last_page(self):
        self.assertEqual(count_pages(21, 10), 3)
