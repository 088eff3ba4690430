package callout

import (
	"io"

	"github.com/sendling/sendling/internal/message"
)

// Gather reads body until it ends, or until more than limit bytes have come.
func Gather(body message.Body, limit int) (data []byte, ended bool, err error) {
	for len(data) <= limit {
		chunk, err := body.Next()
		data = append(data, chunk...)
		if err == io.EOF { //nolint:errorlint // an error that only wraps io.EOF is a body cut short
			return data, true, nil
		} else if err != nil {
			return nil, false, err
		}
	}
	return data, false, nil
}

// Resume returns a body that gives data again, and then whatever is left of rest.
func Resume(data []byte, ended bool, rest message.Body) message.Body {
	return &resumed{Body: rest, data: data, ended: ended}
}

type resumed struct {
	message.Body
	data  []byte
	ended bool
}

func (r *resumed) Next() ([]byte, error) {
	data := r.data
	r.data = nil
	switch {
	case r.ended:
		return data, io.EOF
	case len(data) > 0:
		return data, nil
	}
	return r.Body.Next()
}

func (r *resumed) Ready() bool { return r.ended || len(r.data) > 0 || r.Body.Ready() }
