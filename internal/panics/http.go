package panics

import "net/http"

// Handler resets a request for which next panics. So would net/http, but it would log the panic's value.
func (r *Reporter) Handler(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		defer r.Recover(func(error) { panic(http.ErrAbortHandler) })
		next.ServeHTTP(w, req)
	})
}
