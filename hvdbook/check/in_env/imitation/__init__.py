"""Makes one machine look to a script like several hosts, and its CPU like a GPU."""
