"""What both systems use. It imports nothing else of ours."""
