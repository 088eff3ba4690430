package codec

import "github.com/sendling/sendling/internal/message"

// CloseBody closes a request's body, which may be a filter's, on a goroutine of the codec's.
func (o *Options) CloseBody(body message.Body) {
	defer o.Panics.Recover(nil)
	body.Close()
}

// CloseResponse closes the response to req. If a filter panics at that, the cancellation frees the upstream.
func (o *Options) CloseResponse(req *message.Request, resp *message.Response) {
	defer o.Panics.Recover(req.Cancel)
	resp.Close()
}
