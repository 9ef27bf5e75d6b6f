"""Maps a kernel's axes to thread blocks, loops and tiles, with one module for each family of schedules."""
