package hashpolicy

import (
	"fmt"
	"strings"

	"github.com/cespare/xxhash/v2"
	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"
	"golang.org/x/net/http/httpguts"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/message"
)

// cookie is one that the proxy gives to clients.
type cookie struct{ name, attributes string }

// compileCookie returns nil for a cookie that is only read.
func compileCookie(s compile.Scope, cfg *routev3.RouteAction_HashPolicy_Cookie) *cookie {
	if cfg.GetTtl() == nil {
		return nil
	}
	c := &cookie{name: cookieToken(s.Field("name"), cfg.GetName())}
	if seconds := cfg.GetTtl().GetSeconds(); seconds != 0 {
		c.attributes += fmt.Sprint("; Max-Age=", seconds)
	}
	if cfg.GetPath() != "" {
		c.attributes += "; Path=" + attributeValue(s.Field("path"), cfg.GetPath())
	}
	for i, attribute := range cfg.GetAttributes() {
		at := s.Field("attributes").Index(i)
		c.attributes += "; " + cookieToken(at.Field("name"), attribute.GetName())
		if attribute.GetValue() != "" {
			c.attributes += "=" + attributeValue(at.Field("value"), attribute.GetValue())
		}
	}
	c.attributes += "; HttpOnly"
	return c
}

func cookieToken(s compile.Scope, name string) string {
	if !httpguts.ValidHeaderFieldName(name) {
		s.Failf("use letters, digits, hyphens and underscores", "%q cannot be a name in a cookie", name)
	}
	return name
}

func attributeValue(s compile.Scope, value string) string {
	if !httpguts.ValidHeaderFieldValue(value) || strings.Contains(value, ";") {
		s.Fail("a cookie's attribute cannot hold a semicolon or a control character", "list each attribute by itself")
	}
	return value
}

// issue gives every request of a connection the same value, so that those sent before the
// first response arrives still go to one endpoint.
func (c *cookie) issue(conn *message.Conn) (value, setCookie string) {
	value = fmt.Sprintf("%016x", xxhash.Sum64String(fmt.Sprint(conn.RemoteAddr(), conn.LocalAddr())))
	return value, c.name + `="` + value + `"` + c.attributes
}
