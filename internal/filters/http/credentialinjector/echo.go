package credentialinjector

import (
	"strings"

	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/scrub"
)

const (
	allowEchoAdvice  = " Set allow_echo on the credential to pass it on unread."
	unreadableTunnel = "A tunnel other than a WebSocket cannot be checked for an echo of the credential." + allowEchoAdvice
)

func isWebSocket(req *message.Request) bool { return strings.EqualFold(req.Upgrade, "websocket") }

// echoingMethod finds a method whose answer is the request as the upstream received it.
func (c *credential) echoingMethod(req *message.Request) (string, bool) {
	if !c.own {
		return req.Method, req.Method == "TRACE"
	}
	if method, ok := namesEchoingMethod(req.Method); ok {
		return method, true
	}
	for _, field := range req.Header.Fields() {
		if !strings.HasPrefix(field.Name, "x") {
			continue
		}
		// Servers in the manner of CGI take an underscore for a hyphen.
		switch strings.ReplaceAll(field.Name, "_", "-") {
		case "x-http-method-override", "x-http-method", "x-method-override":
			if method, ok := namesEchoingMethod(field.Value); ok {
				return method, true
			}
		}
	}
	return "", false
}

func namesEchoingMethod(text string) (string, bool) {
	text = strings.ToUpper(text)
	for _, method := range [...]string{"TRACE", "TRACK"} {
		if strings.Contains(text, method) {
			return method, true
		}
	}
	return "", false
}

// forward passes req on, and keeps the secrets of v, which may be nil, out of the reply. That goes
// for a request without the credential too, since it may ask for what an earlier one left behind.
func (f *injector) forward(req *message.Request, next message.Handler, v *version) (*message.Response, error) {
	if v == nil || v.echoes == nil {
		return next.RoundTrip(req)
	}
	scrubber := scrub.Scrubber{Set: v.echoes, Observer: f}
	scrubber.Prepare(req)
	resp, err := next.RoundTrip(req)
	if err != nil {
		return nil, err
	}
	if err := scrubber.Reply(req, resp); err != nil {
		resp.Close()
		f.Unreadable(err)
		text := "The reply cannot be checked for an echo of the credential: " + err.Error() + "." + allowEchoAdvice
		return message.LocalReply(req, 502, text, "unreadable_response"), nil
	}
	return resp, nil
}

// Replaced implements [scrub.Observer].
func (f *injector) Replaced(count int) {
	f.scrubbed.Add(uint64(count))
	if f.echoWarnings.Allow(warningInterval) {
		f.log.Warn("an upstream echoed a secret, which was blanked out of its reply", "secret", f.credential.name())
	}
}

// Unreadable implements [scrub.Observer].
func (f *injector) Unreadable(why error) {
	f.unreadable.Inc()
	if f.unreadableWarnings.Allow(warningInterval) {
		f.log.Warn("withholding a reply that cannot be checked for an echo of the secret; allow_echo would pass it on unread",
			"secret", f.credential.name(), "error", why)
	}
}
