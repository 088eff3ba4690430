package connection

import (
	"errors"
	"net/netip"
	"net/url"
	"strings"

	"github.com/sendling/sendling/internal/compile"
)

// Exposure says whether requests to a URL hold a secret.
type Exposure bool

// A metadata server is asked without a secret, and so may be asked in plaintext.
const (
	SendsSecret   Exposure = true
	SendsNoSecret Exposure = false
)

// URL checks a configured URL. It reports a bad one at s, and then returns an empty one.
func (c *Connection) URL(s compile.Scope, text string, exposure Exposure) *url.URL {
	parsed, cause, fix := c.checkURL(text, exposure)
	if cause != "" {
		s.Fail(cause, fix)
		return new(url.URL)
	}
	c.public = exposure == SendsNoSecret && parsed.Scheme == "http"
	return parsed
}

// ParseURL is [Connection.URL] for one that is found only when the source runs.
func (c *Connection) ParseURL(text string, exposure Exposure) (*url.URL, error) {
	parsed, cause, fix := c.checkURL(text, exposure)
	if cause != "" {
		return nil, errors.New(cause + "; " + fix)
	}
	return parsed, nil
}

// checkURL never quotes text, whose query or user part may hold a secret.
func (c *Connection) checkURL(text string, exposure Exposure) (parsed *url.URL, cause, fix string) {
	const example = "write it like https://idp.example.com/path"
	switch parsed, err := url.Parse(text); {
	case text == "":
		return nil, "no URL is given", example
	case err != nil || parsed.Hostname() == "" || strings.ContainsAny(text, " #"):
		return nil, "this is not a valid URL", example
	case parsed.Scheme != "http" && parsed.Scheme != "https":
		return nil, "the scheme is neither http nor https", example
	case parsed.User != nil:
		return nil, "a user name or password in the URL is not supported", "remove it, and give the secret as a source"
	case parsed.Scheme == "https" || c.cluster != "":
		return parsed, "", ""
	case hasTLS(c.settings):
		return nil, "the connection sets up TLS, which an http:// URL does not use", "write https://"
	case exposure == SendsSecret && !c.settings.AllowPlaintext && !isLoopback(parsed.Hostname()):
		return nil, "a secret would cross the network in plaintext", "write https://, or set connection.allow_plaintext"
	default:
		return parsed, "", ""
	}
}

func isLoopback(host string) bool {
	addr, err := netip.ParseAddr(host)
	return err == nil && addr.IsLoopback() || strings.EqualFold(host, "localhost")
}

// Describe returns a URL without its query, for messages.
func Describe(u *url.URL) string { return u.Scheme + "://" + u.Host + u.EscapedPath() }
