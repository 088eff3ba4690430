package cel

import (
	"strings"

	"cel.dev/cel-go/common/types"
	"cel.dev/cel-go/common/types/ref"

	"github.com/sendling/sendling/internal/message"
)

// head is the headers of a message, or its trailers. The zero value is empty.
type head struct {
	fields *message.Header
	pseudo []string
	lookup func(name string) (string, bool)
}

var (
	requestPseudoHeaders  = []string{":method", ":scheme", ":authority", ":path"}
	responsePseudoHeaders = []string{":status"}
)

func (a *attributes) requestHead() head {
	if a.Request == nil {
		return head{}
	}
	return head{&a.Request.Header, requestPseudoHeaders, a.Request.Lookup}
}

func (a *attributes) responseHead() head {
	if a.Response == nil {
		return head{}
	}
	return head{&a.Response.Header, responsePseudoHeaders, a.Response.Lookup}
}

func (a *attributes) trailerHead() head {
	if a.Trailer == nil {
		return head{}
	}
	return head{fields: a.Trailer, lookup: a.Trailer.Joined}
}

func (h head) size() (size int64) {
	if h.fields == nil {
		return 0
	}
	for _, name := range h.pseudo {
		if value, found := h.lookup(name); found {
			size += int64(len(name) + len(value))
		}
	}
	for _, field := range h.fields.Fields() {
		size += int64(len(field.Name) + len(field.Value))
	}
	return size
}

func (a *attributes) header(h head, name string) ref.Val {
	if h.fields == nil {
		return nil
	}
	value, found := h.lookup(name)
	if !found {
		return nil
	}
	return types.String(a.shown(name, value, a.discreet && h.fields.IsCredential(name)))
}

func (a *attributes) headers(h head) ref.Val {
	return &lazyMap{
		find: func(name string) ref.Val { return a.header(h, strings.ToLower(name)) },
		keys: func() []string {
			if h.fields == nil {
				return nil
			}
			names := append(make([]string, 0, len(h.pseudo)+h.fields.Len()), h.pseudo...)
			for _, field := range h.fields.Fields() {
				names = append(names, field.Name)
			}
			return names
		},
	}
}

func (a *attributes) request(name string) ref.Val {
	switch name {
	case "headers":
		return a.headers(a.requestHead())
	case "path", "scheme", "method":
		return a.header(a.requestHead(), ":"+name)
	case "host":
		return a.header(a.requestHead(), ":authority")
	case "referer":
		return a.header(a.requestHead(), "referer")
	case "useragent":
		return a.header(a.requestHead(), "user-agent")
	case "id":
		return a.header(a.requestHead(), "x-request-id")
	case "url_path", "query":
		if a.Request == nil {
			return nil
		}
		path, query, _ := strings.Cut(a.shown(":path", a.Request.Path, false), "?")
		if name == "url_path" {
			return types.String(path)
		}
		query, _, _ = strings.Cut(query, "#")
		return types.String(query)
	}
	return a.requestProgress(name)
}

func (a *attributes) requestProgress(name string) ref.Val {
	switch info := a.Info; {
	case info == nil:
	case name == "time":
		return types.Timestamp{Time: info.Start}
	case name == "duration" && !a.End.IsZero():
		return types.Duration{Duration: a.End.Sub(info.Start)}
	case name == "protocol":
		return textIfAny(info.Protocol.String())
	case name == "size" && a.Request != nil && a.Request.ContentLength >= 0:
		return types.Int(a.Request.ContentLength)
	case name == "size":
		return types.Int(info.BytesReceived.Load())
	case name == "total_size":
		return types.Int(info.BytesReceived.Load() + a.requestHead().size())
	}
	return nil
}

func (a *attributes) response(name string) ref.Val {
	switch info := a.Info; {
	case name == "headers":
		return a.headers(a.responseHead())
	case name == "trailers":
		return a.headers(a.trailerHead())
	case name == "code" && a.Response != nil:
		return types.Int(a.Response.Status)
	case name == "grpc_status":
		return a.grpcStatus()
	case info == nil:
	case name == "code_details":
		return textIfAny(info.Details)
	case name == "flags":
		return types.Int(info.Flags)
	case name == "size":
		return types.Int(info.BytesSent.Load())
	case name == "total_size":
		return types.Int(info.BytesSent.Load() + a.responseHead().size() + a.trailerHead().size())
	}
	return nil
}

func (a *attributes) grpcStatus() ref.Val {
	if a.Response == nil {
		return nil
	}
	for _, header := range [...]*message.Header{a.Trailer, &a.Response.Header} {
		if header == nil {
			continue
		}
		if status := integer(header.Get("grpc-status")); status != nil {
			return status
		}
	}
	return types.Int(message.GRPCStatusFor(a.Response.Status))
}
