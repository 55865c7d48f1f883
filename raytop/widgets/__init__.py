"""The toolkit that views are built from: lines, tables, panes, graphs and themes."""

# Here, so that the command line can name them without importing their colours.
THEMES = ("dark", "light", "colorblind", "mono", "ember")
