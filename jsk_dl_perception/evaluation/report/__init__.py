"""Results for people to read: lines for the terminal, and HTML reports."""
