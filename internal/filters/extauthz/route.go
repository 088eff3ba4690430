package extauthz

import (
	"maps"

	httpv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/ext_authz/v3"

	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/route"
)

// settings are what a route may change of a check.
type settings struct {
	server server
	// buffer is nil unless the body is sent.
	buffer     *httpv3.BufferSettings
	extensions map[string]string
}

// routeSettings leave nil what they do not change.
type routeSettings struct {
	settings
	disabled, unbuffered bool
}

func (*routeSettings) IsFilterConfig() {}

func compileRouteSettings(ctx extension.Context, cfg *httpv3.ExtAuthzPerRoute) message.FilterConfig {
	check, at := cfg.GetCheckSettings(), ctx.Field("check_settings")
	if check.GetDisableRequestBodyBuffering() && check.GetWithRequestBody() != nil {
		at.Fail("disable_request_body_buffering and with_request_body are both set", "keep one of them")
	}
	return &routeSettings{
		settings:   settings{server: compileServer(at, check), buffer: check.GetWithRequestBody(), extensions: check.GetContextExtensions()},
		disabled:   cfg.GetDisabled(),
		unbuffered: check.GetDisableRequestBodyBuffering(),
	}
}

// settingsFor merges context_extensions over all levels. For the rest, the most specific one alone counts.
func (f *httpFilter) settingsFor(req *message.Request) (s settings, disabled bool) {
	s = f.settings
	var last *routeSettings
	for _, config := range route.FilterConfigs(req.Info.Route, f.name) {
		level, ok := config.(*routeSettings)
		if !ok {
			continue
		}
		if last = level; len(s.extensions) == 0 {
			s.extensions = level.extensions
		} else if len(level.extensions) > 0 {
			s.extensions = maps.Clone(s.extensions)
			maps.Copy(s.extensions, level.extensions)
		}
	}
	if last == nil {
		return s, false
	}
	if last.server != nil {
		s.server = last.server
	}
	if last.buffer != nil || last.unbuffered {
		s.buffer = last.buffer
	}
	return s, last.disabled
}
