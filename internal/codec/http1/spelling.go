package http1

import (
	"slices"
	"strconv"
	"strings"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/message"
)

// respell returns a head with its names in lower case, and how they were written.
func respell(block string, opts *codec.Options) (string, *message.Spelling) {
	spelling := &message.Spelling{Names: make(map[string]string), ProperCase: opts.HTTP1.PreserveCase.ProperCase}
	lowered := []byte(block)
	_, fields := cutLine(block)
	for fields != "" {
		start := len(block) - len(fields)
		var line string
		line, fields = cutLine(fields)
		name, _, _ := strings.Cut(line, ":")
		lowerName(lowered[start : start+len(name)])
		key := string(lowered[start : start+len(name)])
		if _, seen := spelling.Names[key]; !seen && isToken(name) && len(spelling.Names) < opts.MaxHeaderCount {
			spelling.Names[key] = name
		}
	}
	return string(lowered), spelling
}

// respellResponse keeps the reason phrase too, if that is asked for. An upstream that was sent
// a credential could echo it there, where nothing blanks it.
func respellResponse(block string, req *message.Request, opts *codec.Options) (string, *message.Spelling) {
	block, spelling := respell(block, opts)
	isCredential := func(f message.Field) bool { return f.Secrecy == message.Credential }
	if opts.HTTP1.PreserveCase.ForwardReason && req.AddSecrets == nil && !slices.ContainsFunc(req.Header.Fields(), isCredential) {
		line, _ := cutLine(block)
		_, line, _ = strings.Cut(line, " ")
		code, reason, _ := strings.Cut(line, " ")
		// The parser refuses the response if either is invalid.
		spelling.Status, _ = strconv.Atoi(code)
		spelling.Reason = reason
	}
	return block, spelling
}

// spell rewrites a name, which is in lower case, where it lies.
func spell(name []byte, spelling *message.Spelling) {
	if written, ok := spelling.Names[string(name)]; ok {
		copy(name, written)
	} else if spelling.ProperCase {
		capitalise(name)
	}
}
