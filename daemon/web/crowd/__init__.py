"""The crowd app's HTTP routes. Every page is directly in `/crowd/NAME/`, so that links are relative."""
