package statefulsession

import (
	"strconv"
	"strings"
	"time"

	httptypev3 "github.com/envoyproxy/go-control-plane/envoy/type/http/v3"
	"golang.org/x/net/http/httpguts"
	"google.golang.org/protobuf/encoding/protowire"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/lookup"
	"github.com/sendling/sendling/internal/message"
)

// The fields of the protobuf message in Envoy's cookie.
const (
	addressField protowire.Number = 1
	expiryField  protowire.Number = 2
)

type cookie struct {
	name, path string
	// lifetime is in seconds, and zero for none.
	lifetime int64
	// attributes follow the value in Set-Cookie.
	attributes string
}

func compileCookie(s compile.Scope, cfg *httptypev3.Cookie) *cookie {
	c := &cookie{name: cfg.GetName(), path: cfg.GetPath(), lifetime: cfg.GetTtl().GetSeconds()}
	if !httpguts.ValidHeaderFieldName(c.name) {
		s.Field("name").Failf("write letters, digits and dashes", "%q cannot be the name of a cookie", c.name)
	}
	add := func(s compile.Scope, name, value string) {
		if !httpguts.ValidHeaderFieldName(name) || !httpguts.ValidHeaderFieldValue(value) || strings.Contains(value, ";") {
			s.Fail("this cannot be written in a Set-Cookie header", "leave out semicolons and control characters")
		}
		if c.attributes += "; " + name; value != "" {
			c.attributes += "=" + value
		}
	}
	if c.lifetime > 0 {
		add(s.Field("ttl"), "Max-Age", strconv.FormatInt(c.lifetime, 10))
	}
	if c.path != "" {
		add(s.Field("path"), "Path", c.path)
	}
	for i, attribute := range cfg.GetAttributes() {
		add(s.Field("attributes").Index(i), attribute.GetName(), attribute.GetValue())
	}
	c.attributes += "; HttpOnly"
	return c
}

// covers follows the path matching of RFC 6265.
func (c *cookie) covers(path string) bool {
	if c.path == "" || c.path == "/" {
		return true
	}
	rest, ok := strings.CutPrefix(path, c.path)
	return ok && (rest == "" || strings.HasSuffix(c.path, "/") || strings.ContainsAny(rest[:1], "/?#"))
}

func (c *cookie) take(req *message.Request) (string, bool) {
	if !c.covers(req.Path) {
		return "", false
	}
	encoded, _ := lookup.Cookie(&req.Header, c.name)
	value := decode(encoded)
	address, expiry, ok := parseTicket([]byte(value))
	switch {
	case !ok:
		// Older cookies hold the address alone.
		return value, true
	case expiry != 0 && uint64(time.Now().Unix()) > expiry:
		return "", true
	}
	return address, true
}

func parseTicket(data []byte) (address string, expiry uint64, ok bool) {
	for len(data) > 0 {
		field, kind, n := protowire.ConsumeTag(data)
		if n < 0 {
			return "", 0, false
		}
		switch data = data[n:]; {
		case field == addressField && kind == protowire.BytesType:
			address, n = protowire.ConsumeString(data)
		case field == expiryField && kind == protowire.VarintType:
			expiry, n = protowire.ConsumeVarint(data)
		default:
			n = protowire.ConsumeFieldValue(field, kind, data)
		}
		if n < 0 {
			return "", 0, false
		}
		data = data[n:]
	}
	return address, expiry, address != ""
}

func (c *cookie) give(resp *message.Response, address string, moved bool) {
	if !moved {
		return
	}
	ticket := protowire.AppendString(protowire.AppendTag(nil, addressField, protowire.BytesType), address)
	if c.lifetime > 0 {
		ticket = protowire.AppendVarint(protowire.AppendTag(ticket, expiryField, protowire.VarintType), uint64(time.Now().Unix()+c.lifetime))
	}
	resp.Header.Add("set-cookie", c.name+`="`+encode(string(ticket))+`"`+c.attributes)
}
