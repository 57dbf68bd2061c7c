"""Video and audio playback of a policy, in a window or recorded to a file."""
