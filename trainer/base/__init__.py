"""What every layer uses: errors, the console, files, seeds and secrets."""
