package extproc

import (
	filterv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/ext_proc/v3"

	"github.com/sendling/sendling/internal/compile"
)

// The ways to send a body.
const (
	unsent   = filterv3.ProcessingMode_NONE
	streamed = filterv3.ProcessingMode_STREAMED
	buffered = filterv3.ProcessingMode_BUFFERED
	partial  = filterv3.ProcessingMode_BUFFERED_PARTIAL
	duplex   = filterv3.ProcessingMode_FULL_DUPLEX_STREAMED
)

// direction indexes what there is one of for the request, and one for the response.
type direction uint8

const (
	ofRequest direction = iota
	ofResponse
)

// sending says which parts of a message go to the server. The zero value is none.
type sending struct {
	headers, trailers bool
	body              filterv3.ProcessingMode_BodySendMode
}

// mode is a ProcessingMode without defaults.
type mode [2]sending

// with returns m as cfg changes it.
func (m mode) with(cfg *filterv3.ProcessingMode) mode {
	sends := func(setting filterv3.ProcessingMode_HeaderSendMode, before bool) bool {
		return setting == filterv3.ProcessingMode_SEND || setting == filterv3.ProcessingMode_DEFAULT && before
	}
	return mode{
		ofRequest: {
			sends(cfg.GetRequestHeaderMode(), m[ofRequest].headers), sends(cfg.GetRequestTrailerMode(), m[ofRequest].trailers), cfg.GetRequestBodyMode(),
		},
		ofResponse: {
			sends(cfg.GetResponseHeaderMode(), m[ofResponse].headers), sends(cfg.GetResponseTrailerMode(), m[ofResponse].trailers), cfg.GetResponseBodyMode(),
		},
	}
}

func (m mode) hasDuplex() bool { return m[ofRequest].body == duplex || m[ofResponse].body == duplex }

// isPossible is false for a body mode that is unknown, or whose end the server could not see.
func (s sending) isPossible() bool {
	return s.body >= unsent && s.body < duplex || s.body == duplex && s.trailers
}

// compileMode compiles the ProcessingMode at s, which may be nil.
func compileMode(s compile.Scope, cfg *filterv3.ProcessingMode) mode {
	m := mode{ofRequest: {headers: true}, ofResponse: {headers: true}}.with(cfg)
	for d, name := range []string{ofRequest: "request", ofResponse: "response"} {
		if m[d].body == duplex && !m[d].trailers {
			s.Field(name+"_body_mode").Failf("set "+name+"_trailer_mode: SEND", "in %v, trailers are how the server sees some bodies end", duplex)
		}
	}
	return m
}
