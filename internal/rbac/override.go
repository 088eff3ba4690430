package rbac

import (
	"net/url"
	"slices"
	"strings"

	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/message"
)

// Override is a part of a request that many servers obey in place of its request line.
type Override struct {
	// Source is the name of the header or query parameter.
	Source string
	// Method and Path are the request as such a server would take it. Path has no query.
	Method, Path string
}

// maxOverrides bounds the work, since each method is tried with each path.
const maxOverrides = 8

// refusedOverride returns the first way of obeying the request's overrides that is denied.
func (e *Engine) refusedOverride(req *message.Request) *Override {
	methods, paths := findOverrides(req)
	if len(methods)+len(paths) == 0 {
		return nil
	}
	own, _ := req.SplitPath()
	methods = slices.Insert(methods, 0, override{value: req.Method})
	paths = slices.Insert(paths, 0, override{value: req.Path})
	for i, method := range methods {
		for j, path := range paths {
			taken := &message.Request{
				Method: method.value, Scheme: req.Scheme, Authority: req.Authority, Path: path.value, Header: req.Header, Info: req.Info,
			}
			if i+j <= maxOverrides && e.judge(subject{conn: req.Info.Conn, req: taken}).Allowed {
				continue
			}
			if j == 0 {
				return &Override{Source: method.source, Method: method.value, Path: own}
			}
			bare, _ := taken.SplitPath()
			return &Override{Source: path.source, Method: method.value, Path: bare}
		}
	}
	return nil
}

type override struct{ source, value string }

func findOverrides(req *message.Request) (methods, paths []override) {
	for _, f := range req.Header.Fields() {
		if !strings.HasPrefix(f.Name, "x") {
			continue
		}
		// CGI and its heirs cannot tell an underscore from a hyphen.
		switch strings.ReplaceAll(f.Name, "_", "-") {
		case "x-http-method-override", "x-http-method", "x-method-override":
			methods = append(methods, override{f.Name, strings.ToUpper(f.Value)})
		case "x-original-url", "x-original-uri", "x-rewrite-url":
			paths = append(paths, override{f.Name, f.Value})
		}
	}
	_, query := req.SplitPath()
	for pair := range strings.FieldsFuncSeq(query, func(r rune) bool { return r == '&' || r == ';' }) {
		name, value, _ := strings.Cut(pair, "=")
		// PHP makes an underscore of a dot.
		if name = unescape(name); name == "_method" || name == ".method" || name == "$httpMethod" {
			methods = append(methods, override{name, strings.ToUpper(unescape(value))})
		}
	}
	return methods, paths
}

func unescape(text string) string {
	if decoded, err := url.QueryUnescape(text); err == nil {
		return strings.TrimSpace(decoded)
	}
	return text
}

// Record leaves o where [RefusedOverride] finds it.
func (o *Override) Record(info *message.Info) {
	info.SetMetadata(HTTPNamespace, overrideKey, structpb.NewListValue(&structpb.ListValue{Values: []*structpb.Value{
		structpb.NewStringValue(o.Source), structpb.NewStringValue(strings.ToValidUTF8(o.Method, "?")), structpb.NewStringValue(strings.ToValidUTF8(o.Path, "?")),
	}}))
}

// RefusedOverride returns the override for which the HTTP filter refused a request, if it did.
func RefusedOverride(info *message.Info) (Override, bool) {
	values := info.Metadata[HTTPNamespace].GetFields()[overrideKey].GetListValue().GetValues()
	if len(values) != 3 {
		return Override{}, false
	}
	return Override{Source: values[0].GetStringValue(), Method: values[1].GetStringValue(), Path: values[2].GetStringValue()}, true
}

const overrideKey = "refused_override"
