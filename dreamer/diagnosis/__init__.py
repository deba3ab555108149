"""What holds a run back: measurements on fresh episodes, a verdict, and a page."""
