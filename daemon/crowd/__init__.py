"""The crowd app: accounts, forecast entry, release after the deadline, and its pages' contents."""
