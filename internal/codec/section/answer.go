package section

import (
	"errors"
	"strings"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/message"
)

// Why a message cannot be sent.
var (
	ErrBodyLength = errors.New("the body's length differs from its content-length")
	ErrBadStatus  = errors.New("the status is not that of a final response")
)

// Question is what a request's response depends on.
type Question struct {
	Method  string
	Upgrade bool
}

// Answer is how a response goes on the wire.
type Answer struct {
	Status        int
	ContentLength int64
	Body          message.Body
	OpensTunnel   bool
}

// AnswerFor may change the status of resp.
func AnswerFor(asked Question, resp *message.Response) (Answer, error) {
	success := resp.Status/100 == 2
	switch {
	case asked.Upgrade && resp.Status == 101:
		return Answer{200, message.UnknownLength, resp.Body, true}, nil
	case asked.Method == "CONNECT" && success:
		return Answer{resp.Status, message.UnknownLength, resp.Body, true}, nil
	case resp.Status < 200 || resp.Status > 999:
		return Answer{}, ErrBadStatus
	case asked.Upgrade && success:
		// The upstream ignored the upgrade, but any 2xx would tell the client that it held.
		resp.Status = 502
	}
	a := Answer{Status: resp.Status, ContentLength: resp.ContentLength, Body: resp.Body}
	switch {
	case a.Status == 204:
		a.Body, a.ContentLength = nil, message.UnknownLength
	case HasNoContent(asked.Method, a.Status):
		a.Body = nil
	case a.Body == nil && a.ContentLength > 0:
		return Answer{}, ErrBodyLength
	}
	return a, nil
}

// HasNoContent reports whether a response has no body, whatever length it declares.
func HasNoContent(method string, status int) bool {
	return method == "HEAD" || status == 204 || status == 304
}

// IsWritten reports whether a field of a message's Header goes on the wire.
func IsWritten(f message.Field) bool {
	return !codec.IsFramingField(f.Name) && (f.Name != "te" || strings.EqualFold(f.Value, "trailers"))
}
