// Package message holds the one form that requests, responses and connections take
// inside the proxy, whichever protocol carried them. It imports nothing of ours.
package message

// Handler answers a request.
//
// It returns a response or an error, never both. The caller closes the response.
// Cancelling the request ends a blocked RoundTrip, and a blocked read of the
// response's body, with the cause that was given.
//
// A Handler may go on reading req.Body after it returns, but touches nothing else
// of req once it has failed or its response is closed.
type Handler interface {
	RoundTrip(req *Request) (*Response, error)
}

// HandlerFunc makes a Handler of a function.
type HandlerFunc func(req *Request) (*Response, error)

// RoundTrip calls f.
func (f HandlerFunc) RoundTrip(req *Request) (*Response, error) { return f(req) }

// Filter is one step of a downstream or upstream chain. It passes the request to
// next, or refuses it with a [LocalReply]. It is called concurrently.
type Filter interface {
	RoundTrip(req *Request, next Handler) (*Response, error)
}

// SkipAware is a Filter with something to do even when a route turns it off.
type SkipAware interface {
	Skipped(req *Request)
}

// NamedFilter is a Filter under the name by which routes refer to it.
type NamedFilter struct {
	Name   string
	Filter Filter
	// Disabled leaves the filter off unless the route turns it on.
	Disabled bool
}

// Chain joins filters into a Handler. The last one must be terminal: it is given no
// next Handler and no route can turn it off.
func Chain(filters []NamedFilter) Handler {
	var next Handler
	for i := len(filters) - 1; i >= 0; i-- {
		next = &link{NamedFilter: filters[i], next: next}
	}
	return next
}

type link struct {
	NamedFilter
	next Handler
}

func (l *link) RoundTrip(req *Request) (*Response, error) {
	if l.next != nil && l.disabledOn(req.Info.Route) {
		if filter, ok := l.Filter.(SkipAware); ok {
			filter.Skipped(req)
		}
		return l.next.RoundTrip(req)
	}
	return l.Filter.RoundTrip(req, l.next)
}

func (l *link) disabledOn(route Route) bool {
	if route != nil {
		if disabled, decided := route.FilterDisabled(l.Name); decided {
			return disabled
		}
	}
	return l.Disabled
}
