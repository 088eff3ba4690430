package message

import "time"

// Observer is told how an exchange ended, when the access logs are. It keeps nothing of the exchange.
type Observer interface {
	// Observe is given a nil resp if there was no response, and a nil trailer unless one ended it.
	Observe(req *Request, resp *Response, trailer *Header, end time.Time)
}
