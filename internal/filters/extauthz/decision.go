package extauthz

import (
	"encoding/json"
	"strings"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	"golang.org/x/net/http/httpguts"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/mutation"
)

// verdict is what became of a check. The zero value lets nobody in.
type verdict uint8

const (
	failed verdict = iota
	denied
	allowed
)

func (v verdict) String() string { return [...]string{"ERROR", "DENIED", "OK"}[v] }

// decision is a server's answer, over either protocol. Nothing in it has been checked yet.
type decision struct {
	verdict verdict
	// cause is why no answer came.
	cause    error
	metadata map[string]*structpb.Value

	// These are for a request that is allowed.
	requestChanges, responseChanges []mutation.Change
	setQuery                        []*corev3.QueryParameter
	removeQuery                     []string

	// These are the reply to one that is not. status is 0 if the server gave none.
	status  int
	headers []mutation.Change
	body    string
}

// statusOr returns the server's status if a reply can have it.
func (d *decision) statusOr(fallback int) int {
	if d.status < 200 || d.status > 599 {
		return fallback
	}
	return d.status
}

// shadow returns the decision as a ShadowDecision in JSON. status is 0 for a connection.
func (d *decision) shadow(status int) string {
	type header struct {
		Key   string `json:"key"`
		Value string `json:"value"`
	}
	record := struct {
		Result  string   `json:"check_result"`
		Status  int      `json:"status_code,omitempty"`
		Headers []header `json:"response_headers,omitempty"`
	}{Result: d.verdict.String(), Status: status}
	if d.verdict == denied && status != 0 {
		for _, change := range d.headers {
			record.Headers = append(record.Headers, header{change.Name, change.Value})
		}
	}
	text, _ := json.Marshal(record) // Strings and numbers cannot fail.
	return string(text)
}

// remove passes over a name that no header can have, as Envoy does.
func (d *decision) remove(name string) {
	if httpguts.ValidHeaderFieldName(strings.TrimPrefix(name, ":")) {
		d.requestChanges = append(d.requestChanges, mutation.Change{Action: mutation.Remove, Name: name})
	}
}
