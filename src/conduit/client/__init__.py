"""Starting the node and calling it, from blocking and from asynchronous code."""
