"""All code that uses Lightning's private names. `names` lists them, and checks that they exist."""
