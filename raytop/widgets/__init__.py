"""The toolkit that views are built from: lines, tables, panes, graphs and themes."""
