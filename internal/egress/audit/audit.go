// Package audit defines the line that the gate writes for each request.
package audit

import (
	"encoding/json"
	"time"
)

// Line is one JSON object on a line of its own.
type Line struct {
	Time   time.Time `json:"time"`
	Caller string    `json:"caller,omitempty"`
	// Client is the address that connected to the proxy.
	Client string `json:"client,omitempty"`
	Method string `json:"method"`
	// Scheme is empty for CONNECT.
	Scheme string `json:"scheme,omitempty"`
	// Destination is host:port in canonical form. It is empty if the request named none that is valid.
	Destination string `json:"destination,omitempty"`
	// Path has no query, since that may hold a secret.
	Path string `json:"path,omitempty"`
	// Upstream is the entry that the destination matched, and Rule the one that allowed the request.
	Upstream string   `json:"upstream,omitempty"`
	Rule     string   `json:"rule,omitempty"`
	Decision Decision `json:"decision"`
	// Reason says why a request was denied, or why one that was allowed failed.
	Reason Reason `json:"reason,omitempty"`
	// Detail is the reason in words.
	Detail string `json:"detail,omitempty"`
	// Credentials names the secrets that go with the request.
	Credentials []string `json:"credentials,omitempty"`
	// Status is zero if the client got none.
	Status int `json:"status"`
	// Fix says what would let the request through: YAML for the file, or a YAML comment where no edit would.
	Fix string `json:"fix,omitempty"`
}

// Decision is whether the configuration let a request through.
type Decision string

// The decisions.
const (
	Allow Decision = "allow"
	Deny  Decision = "deny"
)

// Reason is a short, fixed word for what went wrong.
type Reason string

// The reasons for a denial.
const (
	Malformed             Reason = "malformed"
	UpgradeNotAllowed     Reason = "upgrade_not_allowed"
	BadTarget             Reason = "bad_target"
	Unauthenticated       Reason = "unauthenticated"
	CallerUnverifiable    Reason = "caller_unverifiable"
	CallerExpired         Reason = "caller_expired"
	HostNotListed         Reason = "host_not_listed"
	CallerNotListed       Reason = "caller_not_listed"
	SchemeNotListed       Reason = "scheme_not_listed"
	RequestNotAllowed     Reason = "request_not_allowed"
	OverrideHeader        Reason = "override_header"
	HostMismatch          Reason = "host_mismatch"
	ServerNameMismatch    Reason = "server_name_mismatch"
	WebPage               Reason = "web_page"
	CannotCarryCredential Reason = "cannot_carry_credential"
	AddressRefused        Reason = "address_refused"
)

// The reasons for which a request that was allowed fails.
const (
	CredentialMissing   Reason = "credential_missing"
	NameNotResolved     Reason = "name_not_resolved"
	UpstreamNotVerified Reason = "upstream_not_verified"
	UpstreamFailed      Reason = "upstream_failed"
	Abandoned           Reason = "abandoned"
)

// Parse reads a line. It reports false for other output, such as a log line.
func Parse(text []byte) (Line, bool) {
	var line Line
	err := json.Unmarshal(text, &line)
	return line, err == nil && (line.Decision == Allow || line.Decision == Deny)
}
