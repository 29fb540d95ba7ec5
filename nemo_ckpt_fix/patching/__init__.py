"""Import hooks, patches, wrappers and gates. Nothing here knows any one fix."""
