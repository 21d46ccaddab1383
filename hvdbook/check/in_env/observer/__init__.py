"""Watches an unedited training script from inside a rank, for `hvdbook check`.

It only reports, through files, and sends no collective of its own. hvdbook/check judges.
"""
