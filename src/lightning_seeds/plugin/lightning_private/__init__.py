"""Every use of Lightning's private names."""
