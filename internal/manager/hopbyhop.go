package manager

import (
	"strings"

	"github.com/sendling/sendling/internal/message"
)

// maxConnectionOptions is Envoy's bound on the names in a Connection header.
const maxConnectionOptions = 9

// dropHopByHop removes the fields that concern only the connection that a message came
// on. It reports false if Connection names too many, or one that a client must not be
// able to take off a request.
func dropHopByHop(header *message.Header, upgrading bool) (ok bool) {
	present, needsReading := false, false
	for i := range header.Fields() {
		if f := &header.Fields()[i]; isHopByHop(f.Name) {
			// Nearly every Connection header names only a field that goes anyway.
			needsReading = needsReading || f.Name != "connection" || f.Value != "keep-alive" || upgrading || present
			present = true
		}
	}
	if needsReading {
		return dropNamedFields(header, upgrading)
	}
	if present {
		header.Del("connection")
	}
	return true
}

func isHopByHop(name string) bool {
	switch name {
	case "connection", "upgrade", "keep-alive", "proxy-connection", "transfer-encoding", "te":
		return true
	}
	return false
}

func dropNamedFields(header *message.Header, upgrading bool) (ok bool) {
	var storage [maxConnectionOptions]string
	named, ok := storage[:0], true
	for option := range header.Tokens("connection") {
		if len(named) == maxConnectionOptions {
			ok = false
			break
		}
		named, ok = append(named, option), ok && !isProtected(option)
	}
	wantsTrailers := header.HasToken("te", "trailers")

	header.DelFunc(func(f message.Field) bool {
		if isHopByHop(f.Name) {
			return !upgrading || f.Name != "connection" && f.Name != "upgrade"
		}
		for _, option := range named {
			if strings.EqualFold(option, f.Name) {
				return true
			}
		}
		return false
	})
	if wantsTrailers {
		header.Add("te", "trailers")
	}
	return ok
}

func isProtected(option string) bool {
	return option[0] == ':' || strings.EqualFold(option, "x-forwarded-for") ||
		strings.EqualFold(option, "x-forwarded-host") || strings.EqualFold(option, "x-forwarded-proto")
}
