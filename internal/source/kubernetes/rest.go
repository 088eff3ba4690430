package kubernetes

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"time"
	"unicode"

	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/source/connection"
)

const (
	authenticationV1 = "authentication.k8s.io/v1"
	// maxStatusSize bounds the body of a refusal, and maxMessageSize what is quoted of it.
	maxStatusSize, maxMessageSize = 64 << 10, 400
)

// request is a GET, unless it has a body.
type request struct {
	// path is made of names that have been checked.
	path  string
	query url.Values
	body  []byte
	// needs says what RBAC has to allow.
	needs string
	// secret is a part of the body that no error may quote.
	secret string
}

func (s *server) prepare(r request) (out connection.Request, token string, err error) {
	out = connection.Request{Method: http.MethodGet, URL: new(*s.root), Header: http.Header{"Accept": {"application/json"}}, Body: r.body}
	out.URL.Path, out.URL.RawPath, out.URL.RawQuery = strings.TrimSuffix(s.root.Path, "/")+r.path, "", r.query.Encode()
	if r.body != nil {
		out.Method = http.MethodPost
		out.Header.Set("Content-Type", "application/json")
	}
	if s.token != nil {
		token, err = s.token()
		out.Header.Set("Authorization", "Bearer "+token)
	}
	return out, token, err
}

// call returns the body of a successful reply.
func (s *server) call(ctx context.Context, r request) ([]byte, error) {
	out, token, err := s.prepare(r)
	if err != nil {
		return nil, err
	}
	reply, err := s.conn.Do(ctx, out)
	if err != nil {
		return nil, err
	}
	if reply.Status/100 != 2 {
		return nil, newRefusal(reply, r, token)
	}
	return reply.Body, nil
}

// open is call for a body that lasts until ctx ends.
func (s *server) open(ctx context.Context, r request) (io.ReadCloser, error) {
	out, token, err := s.prepare(r)
	if err != nil {
		return nil, err
	}
	stream, err := s.conn.Open(ctx, out)
	if err != nil {
		return nil, err
	}
	if stream.Status != http.StatusOK {
		defer stream.Body.Close()
		body, _ := io.ReadAll(io.LimitReader(stream.Body, maxStatusSize))
		return nil, newRefusal(connection.Reply{Head: stream.Head, Body: body}, r, token)
	}
	return stream.Body, nil
}

// create posts an object of the authentication group, and returns the status that it is given.
func create[Status, Spec any](ctx context.Context, at *server, kind string, spec Spec, r request) (*Status, error) {
	var err error
	r.body, err = json.Marshal(struct {
		APIVersion string `json:"apiVersion"`
		Kind       string `json:"kind"`
		Spec       Spec   `json:"spec"`
	}{authenticationV1, kind, spec})
	if err != nil {
		return nil, err
	}
	body, err := at.call(ctx, r)
	if err != nil {
		return nil, err
	}
	var reply struct {
		Kind   string
		Status *Status
	}
	if json.Unmarshal(body, &reply) != nil || reply.Kind != kind || reply.Status == nil {
		return nil, at.unexpected(kind)
	}
	return reply.Status, nil
}

// unexpected stands in for the errors of package json, which may quote a secret.
func (s *server) unexpected(kind string) error {
	return fmt.Errorf("the reply of %s is not a %s; check that this is the API server's address", connection.Describe(s.root), kind)
}

// status is how the API server reports a failure, in a reply or in a watch.
type status struct {
	Kind, Message string
	Code          int
	Details       struct {
		Kind              string
		RetryAfterSeconds int32
	}
}

// refusal is a failure that the API server reported.
type refusal struct {
	code int
	// about is the resource that it concerns, such as serviceaccounts.
	about string
	text  string
	pause time.Duration
}

func (r *refusal) Error() string { return r.text }

func newRefusal(reply connection.Reply, r request, token string) *refusal {
	var s status
	if json.Unmarshal(reply.Body, &s) != nil || s.Kind != "Status" {
		s = status{Message: http.StatusText(reply.Status)}
	}
	s.Code = reply.Status
	refused := s.refusal(r, token)
	refused.pause = max(refused.pause, reply.RetryAfter())
	return refused
}

func (s status) refusal(r request, token string) *refusal {
	text := fmt.Sprintf("the API server answered %d (%s)", s.Code, printable(s.Message, token, r.secret))
	switch s.Code {
	case http.StatusUnauthorized:
		text += "; check that the token or client certificate is this cluster's, and has not expired"
	case http.StatusForbidden:
		text += "; RBAC must allow " + r.needs
	}
	return &refusal{code: s.Code, about: s.Details.Kind, text: text, pause: time.Duration(s.Details.RetryAfterSeconds) * time.Second}
}

// printable makes the server's words fit for one line of a log.
func printable(text string, secrets ...string) string {
	for _, secret := range secrets {
		if secret != "" {
			text = strings.ReplaceAll(text, secret, message.Redacted)
		}
	}
	return strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return ' '
	}, text[:min(len(text), maxMessageSize)])
}
