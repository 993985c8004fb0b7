"""A server of several models. Each is loaded on demand in a *worker*, a process with a server of that one model.

The *front* listens to the clients, and passes each request on to its model's worker over a private socket. When a
worker ends, all of its memory comes back, and when one crashes, the others go on.
"""
