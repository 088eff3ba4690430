package credentialinjector

import (
	"cmp"
	"encoding/base64"

	"github.com/sendling/sendling/internal/message"
)

// form is a way for a request to carry a credential.
type form interface {
	place(req *message.Request) place
	// bind returns the injection of these values, and the text that it makes of them, if it encodes them.
	bind(secrets values) (inject injection, encoded string)
}

// preparer is a form with work to do once for a request, however often that is sent.
type preparer interface {
	prepare(req *message.Request) (refusal *message.Response, err error)
}

// injection adds a credential to a request.
type injection func(req *message.Request)

// place is what a request has where the credential would go.
type place uint8

const (
	vacant place = iota
	// taken is a place that holds the client's own credential.
	taken
	// absent is the place in a request that does not ask for the credential, or cannot carry it.
	absent
)

func takenIf(condition bool) place {
	if condition {
		return taken
	}
	return vacant
}

// header is the name of a header that a credential has to itself.
type header string

func (h header) place(req *message.Request) place { return takenIf(req.Header.Has(string(h))) }

func (h header) set(req *message.Request, value string) {
	req.Header.SetField(message.Field{Name: string(h), Value: value, Secrecy: message.Credential})
}

type headerForm struct {
	header
	prefix string
}

func bearer() form { return headerForm{header: defaultHeader, prefix: "Bearer "} }

func (f headerForm) bind(secrets values) (injection, string) {
	value := f.prefix + secrets[mainPart]
	return func(req *message.Request) { f.set(req, value) }, ""
}

type basicForm struct {
	header
	user string
}

func (f basicForm) bind(secrets values) (injection, string) {
	encoded := base64.StdEncoding.EncodeToString([]byte(cmp.Or(secrets[userPart], f.user) + ":" + secrets[mainPart]))
	value := "Basic " + encoded
	return func(req *message.Request) { f.set(req, value) }, encoded
}
