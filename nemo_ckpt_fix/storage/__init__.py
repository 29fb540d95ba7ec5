"""One small interface over a directory or a bucket, the commit, and checks. Imports no torch."""
