"""Each protocol is a translation: from its body to one request, and from that request's output to its reply."""
