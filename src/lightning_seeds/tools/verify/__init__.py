"""Runs a user's script for a few steps, again on other layouts and across a resume, and compares the traces.

In the command's own process:

    checks       decides which runs each check needs, and compares them
    launch       starts `python SCRIPT` for one `Plan`, and brings back its `Fit`
    report       holds the checks' results, and prints them

In the script's processes:

    startup      is imported by Python before the script, and wraps a few of Lightning's methods
    wrappers     stand in for those methods: they follow the plan, and protect the user's files
    short_fit    the callback that sets the workers, counts the steps and ends the run
"""
