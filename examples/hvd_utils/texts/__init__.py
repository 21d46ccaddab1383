"""Reads texts and tables of texts. It needs chardet 7, and so Python 3.10."""
