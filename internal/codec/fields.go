package codec

// IsFramingField reports whether a header concerns one hop's framing or connection.
// Codecs derive these from the message and never copy them from its Header.
func IsFramingField(name string) bool {
	switch name {
	case "connection", "content-length", "host", "keep-alive", "proxy-connection", "transfer-encoding", "upgrade":
		return true
	}
	return false
}

// IsIdempotent reports whether a request may be sent again when it is unknown if it arrived.
func IsIdempotent(method string) bool {
	switch method {
	case "GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE":
		return true
	}
	return false
}
